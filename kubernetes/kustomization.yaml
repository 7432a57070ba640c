# See docs/guides/deploying.md. proxy.conf spells out the namespace and the services' names.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kernelwire
resources:
  - namespace.yaml
  - server.yaml
  - scaling.yaml
  - proxy.yaml
configMapGenerator:
  - name: kernelwire-proxy
    files: [proxy.conf]
