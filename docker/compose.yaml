# docker compose -f docker/compose.yaml up
# Nobody is authenticated, so the ports are published on the host's loopback only.
name: kernelwire
services:
  kernelwire:
    image: kernelwire:0.1.0
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [--allow_insecure_remote]
    ports: ["127.0.0.1:50051:50051"]
    read_only: true
    cap_drop: [ALL]
    restart: on-failure:3
    stop_grace_period: 60s # More than the lease grace and the drain.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
  prometheus:
    image: prom/prometheus:v2.55.1
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro"]
  grafana:
    image: grafana/grafana:11.3.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # As a viewer.
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/kernelwire.json
    volumes:
      - ./grafana/dashboard.json:/etc/grafana/kernelwire.json:ro
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
