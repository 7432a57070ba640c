# The gateway finds the servers by watching their pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kernelwire-gateway
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kernelwire-gateway
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kernelwire-gateway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kernelwire-gateway}
subjects:
  - {kind: ServiceAccount, name: kernelwire-gateway}
---
# Whoever reaches a relay is the gateway's tenant, so the cluster must enforce this.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kernelwire-relay
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kernelwire-server}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}, {port: 9090}]
    - ports: [{port: 50052}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kernelwire-gateway}
