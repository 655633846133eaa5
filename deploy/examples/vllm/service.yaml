apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector:
    app: vllm # Both tracks.
  ports:
    - {name: http, port: 8000, targetPort: http}
