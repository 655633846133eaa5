# The dashboard compares vLLM's own latency. Apply this if nothing scrapes vLLM yet.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
spec:
  selector:
    matchLabels:
      app: vllm
  podMetricsEndpoints:
    - port: http
