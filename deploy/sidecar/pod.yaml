apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        slotwise: sidecar
    spec:
      initContainers:
        # No probes: a failing one would hold the worker back, or take its pod out of service.
        - name: slotwise
          image: slotwise:0.2.0
          restartPolicy: Always
          env:
            # The worker may run as any user, and only this pod sees the folder.
            - name: SLOTWISE_SOCKET_MODE
              value: "666"
            - name: SLOTWISE_HTTP_TOKEN
              valueFrom:
                secretKeyRef: {name: slotwise, key: http-token, optional: true}
          ports:
            - {name: slotwise-http, containerPort: 9471}
          # Equal, or a Guaranteed pod would lose its class, and with it its pinned cores.
          # No whole number, or the kubelet would pin this container too, and could refuse it half of a core's threads.
          resources:
            requests: {cpu: 1500m, memory: 1Gi}
            limits: {cpu: 1500m, memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532 # Or it would inherit the pod's, which is often root.
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: slotwise-socket, mountPath: /run/slotwise}
            - {name: slotwise-tmp, mountPath: /tmp}
      containers:
        - name: slotwise-worker
          env:
            - name: SLOTWISE_OBSERVE
              value: unix:///run/slotwise/grpc.sock
          volumeMounts:
            - {name: slotwise-socket, mountPath: /run/slotwise, readOnly: true}
      # In memory, so that the sidecar starts on a node whose disk is full.
      volumes:
        - name: slotwise-socket
          emptyDir: {medium: Memory}
        - name: slotwise-tmp
          emptyDir: {medium: Memory}
