apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 3
  selector:
    matchLabels: {app: vllm, track: stable}
  template:
    metadata:
      labels: {app: vllm, track: stable}
    spec:
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT, which vLLM reads.
      containers:
        - name: vllm
          image: vllm
          command: [vllm, serve]
          args: [Qwen/Qwen3-8B, --max-model-len=4096, --max-num-seqs=128]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
