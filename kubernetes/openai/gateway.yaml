# What OpenAI's clients connect to.
apiVersion: v1
kind: Service
metadata:
  name: kernelwire-openai
spec:
  selector: {app.kubernetes.io/name: kernelwire-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# One pod, since each gateway knows only the prefixes that it has routed itself.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kernelwire-gateway
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: kernelwire-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kernelwire-gateway}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "29000"
    spec:
      serviceAccountName: kernelwire-gateway
      terminationGracePeriodSeconds: 200 # More than preStop and the gateway's own 180 s.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: kernelwire-gateway:1.13.0
          args:
            - --host=0.0.0.0
            - --port=8000
            - --api-key=$(API_KEY)
            - --service-discovery
            - --service-discovery-namespace=kernelwire
            - --service-discovery-port=50052
            - --selector=app.kubernetes.io/name=kernelwire-server
            - --policy=cache_aware # A prompt goes to the replica that has seen its prefix.
            - --health-check-interval-secs=2
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: kernelwire-gateway, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 29000}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true} # For the tokenizer.
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: kernelwire-models, readOnly: true}
