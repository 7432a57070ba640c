# Adds OpenAI's API for the language model that the `models` component serves.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: kernelwire
resources:
  - gateway.yaml
  - access.yaml
configMapGenerator:
  - name: kernelwire-relay
    files: [relay.conf]
patches:
  - path: relay.yaml
