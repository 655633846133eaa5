# Without TLS, gRPC takes any caller, so only this namespace may reach it. HTTP has its token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slotwise-observer
spec:
  podSelector:
    matchLabels:
      slotwise: observer
  ingress:
    - from:
        - podSelector: {}
      ports:
        - port: 9470
    - ports:
        - port: 9471
