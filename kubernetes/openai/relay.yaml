# Runs relay.conf in each server's pod. As a sidecar, it stops only once the server has drained.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kernelwire-server
spec:
  template:
    spec:
      initContainers:
        - name: relay
          restartPolicy: Always
          image: nginx:1.31
          command: [nginx, -e, stderr, -c, /etc/kernelwire/relay/relay.conf]
          ports:
            - {name: relay, containerPort: 50052}
          resources:
            requests: {cpu: 500m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: relay, mountPath: /etc/kernelwire/relay, readOnly: true}
            - {name: gateway-token, mountPath: /etc/kernelwire/gateway, readOnly: true}
            - {name: relay-scratch, mountPath: /run/nginx}
      volumes:
        - name: relay
          configMap: {name: kernelwire-relay}
        - name: gateway-token
          secret:
            secretName: kernelwire-gateway
            items: [{key: token.conf, path: token.conf}]
        - name: relay-scratch
          emptyDir: {}
