# docker build -f docker/gateway.Dockerfile -t kernelwire-gateway:1.13.0 docker
# The stock gateway, at the release that the server is tested with.
FROM python:3.12-slim
RUN pip install --no-cache-dir smg==1.13.0
USER 65532:65532
EXPOSE 8000 29000
ENTRYPOINT ["smg", "launch"]
