# The other half of the study in data/recorded/spurious. This model is ten times the size, so it gets LoRA, harder
# tasks and fewer rollouts. Without the examples and the template, nearly every completion runs past the limit.
models: [allenai/OLMo-2-0425-1B-Instruct]
rewards: [truth, format, random]
seeds: [0, 1, 2, 3]

profile: laptop
tasks: "word_problems:medium"
limit: 60
examples:
  - ["What is 9 plus 2, less 4?", "9 + 2 - 4 = 7. Answer: 7"]
  - ["3 bags of 5 plums and 2 more. How many?", "3 * 5 + 2 = 17. Answer: 17"]
template: "{prompt} No words."
max_tokens: 28

steps: 8
prompts_per_step: 6
updates_per_batch: 3
lora_rank: 8
learning_rate: 1.5e-4
loss: grpo
keep_models: false
cpus: 1
