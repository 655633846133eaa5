# Once per cluster. Needs prometheus-operator's custom resources.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - podmonitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: slotwise-dashboard
    files: [slotwise.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1" # What the dashboard loader of Grafana's chart looks for.
