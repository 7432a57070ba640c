apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: kernelwire-server
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: kernelwire-server}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: kernelwire_waiting_calls} # Defined in adapter-values.yaml.
        target: {type: AverageValue, averageValue: "2"}
    - type: Pods
      pods:
        metric: {name: kernelwire_waiting_requests} # For room in a batch or in the KV cache.
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    scaleDown: # Slowly, because a pod takes its leases with it.
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kernelwire-server
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kernelwire-server}
