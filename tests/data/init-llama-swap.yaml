healthCheckTimeout: 1200
globalTTL: 900
logLevel: debug
apiKeys: [swordfish]

macros:
  folder: /srv/gguf
  length: 8192
  server: >
    /opt/llama/llama-server --port ${PORT}
    -c ${length}

models:
  coder:
    cmd: |
      # two slots, so each has half of ${length}
      ${server} -np 2 \
      -m ${folder}/${MODEL_ID}.gguf
      --chat-template-kwargs '{"plain": true}'
    aliases: [gpt-4o]
    concurrencyLimit: 3
    filters: { stripParams: temperature }
  "coder.5:Big":
    macros: { length: 16384 }
    cmd: ${server} -m ${folder}/big.gguf -a large
    env: [CUDA_VISIBLE_DEVICES=1]
    ttl: 0
  embed:
    cmd: ${server} -m ${folder}/embed.gguf --embeddings -a embed
  boxed:
    cmd: docker run --rm -p ${PORT}:8080 -v ${folder}:/models ghcr.io/ggml-org/llama.cpp:server -m /models/boxed.gguf -c 512
    cmdStop: docker stop boxed
    ttl: 30
  speech:
    cmd: whisper-server --port ${PORT}
  remote:
    proxy: https://example.com

groups:
  small: { persistent: true, swap: false, exclusive: false, members: [embed] }

hooks:
  on_startup: { preload: [coder, embed] }
