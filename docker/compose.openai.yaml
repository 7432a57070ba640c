# OpenAI's API at 127.0.0.1:8000, for the saved model in the folder $MODELS:
# MODELS=$PWD/models docker compose -f docker/compose.yaml -f docker/compose.openai.yaml up
services:
  kernelwire:
    command: [--allow_insecure_remote, --model_dir=/models]
    volumes: &models ["${MODELS:?must name a folder with a saved model}:/models:ro"]
  gateway:
    image: kernelwire-gateway:1.13.0
    build: {context: ., dockerfile: gateway.Dockerfile}
    command:
      - --host=0.0.0.0
      - --port=8000
      - --policy=cache_aware # A prompt goes to the replica that has seen its prefix.
      - --health-check-interval-secs=2
      - --worker-urls
      - grpc://kernelwire:50051 # List a further service like `kernelwire` for each further GPU.
    volumes: *models # For the tokenizer, at the same path.
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      kernelwire: {condition: service_healthy}
    read_only: true
    cap_drop: [ALL]
    restart: on-failure:3
    stop_grace_period: 60s
