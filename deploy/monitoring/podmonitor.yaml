apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: slotwise
spec:
  namespaceSelector:
    any: true
  selector:
    matchExpressions:
      - {key: slotwise, operator: In, values: [sidecar, observer]}
  podMetricsEndpoints:
    - port: slotwise-http
      interval: 30s
