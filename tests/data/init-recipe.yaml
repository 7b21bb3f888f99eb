recipe_version: "2"
model: acme/Writer-8B
model_revision: abc123
runtime: vllm
container: acme/vllm:1
min_nodes: 2
build_args: [--nightly]
mods: [mods/patch-it]
pre_exec: [touch ran]
post_commands: [touch ran]

defaults:
  port: 9100
  tensor_parallel: 2
  share: 0.70
  max_model_len: 32K
  served_model_name: writer
  drafter: '{"method": "ngram", "limits": {"most": 3}}'
  unused: 1

env:
  SWITCH: 1

command: |
  vllm serve {model} \
    --port {port} \
    --max-model-len {max_model_len} \
    --gpu-memory-utilization {share} \
    -tp {tensor_parallel} \
    --speculative-config '{drafter}'
