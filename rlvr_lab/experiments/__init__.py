"""Experiments that are built from the rest of the library.

Did the reward teach anything?

spurious       rewards that say little or nothing about being right
clipping_bias  why such a reward can still move a policy, on policies with three actions
sweep          models x rewards x seeds, and resuming them
sweep_plan     a sweep's config, and each model's tasks, prompt and settings
sweep_jobs     what is done for each model and each cell, in processes here or on Ray
sweep_results  reading a sweep's folder
controls       your reward against a random one, a format-only one and a better prompt
own_task       lesson 13's set-up, from a user's file

Training as the task, in which the candidate is a script that trains a tiny language model:

tiny_lm        the text, the model's form, and its loss, as the evaluator works it out
scripts        `Speedrun` and `FixedBudget`, which run a script on our clock
script_job     their job in the sandbox
"""
