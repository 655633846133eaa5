apiVersion: apps/v1
kind: Deployment
metadata:
  name: slotwise-observer
  labels:
    slotwise: observer
spec:
  replicas: 1 # The ranks of an engine must reach the same one, or a step counts twice.
  selector:
    matchLabels:
      slotwise: observer
  template:
    metadata:
      labels:
        slotwise: observer
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: slotwise
          image: slotwise:0.2.0
          args: [slotwise, serve] # No supervisor: here the kubelet's restarts harm nobody.
          env:
            - name: SLOTWISE_GRPC
              value: "[::]:9470"
            - name: SLOTWISE_HTTP_TOKEN
              valueFrom:
                secretKeyRef: {name: slotwise, key: http-token, optional: true}
          ports:
            - {name: slotwise-grpc, containerPort: 9470}
            - {name: slotwise-http, containerPort: 9471}
          startupProbe:
            httpGet: {path: /readyz, port: slotwise-http}
            periodSeconds: 2
            failureThreshold: 150 # Long enough to compile the kernels.
          readinessProbe:
            httpGet: {path: /readyz, port: slotwise-http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: slotwise-http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory}
