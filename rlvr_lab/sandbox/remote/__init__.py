"""What `fusion`, `modal` and `daytona` share. Read in this order:

- `runner`: the program that is sent with each job, to supervise it.
- `job`: the host's end of a runner, and talking to one through a service's streams.
- `cloud`: jobs, sessions, machines and images, from the few calls that each service supplies.

The services differ in how they cut output and report time-outs and signals, so none of that is left to them.
"""
