"""What runs in the sandbox. These are sent in as source, so they need torch and not this package.

wire        messages to and from the host
native      how a candidate asks for a library to be built
stand_ins   in place of the kernels that this machine cannot run
toolkit     which nvcc to use
devices     the clock of a CPU and of a GPU
inputs      making a call's inputs, and reading its outputs
watch       noting PyTorch's operators, and patches
runner      holds the reference or the candidate, and calls it when told to

Each of the rest is a job:

supervisor  a runner, which on a CPU it times from another process
compiler    builds one library
survey      says what this machine has
stock       the usual evaluator, all in one process
"""
