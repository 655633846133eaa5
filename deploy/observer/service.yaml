apiVersion: v1
kind: Service
metadata:
  name: slotwise-observer
spec:
  selector:
    slotwise: observer
  ports:
    - {name: grpc, port: 9470, targetPort: slotwise-grpc}
    - {name: http, port: 9471, targetPort: slotwise-http}
