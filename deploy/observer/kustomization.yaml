# Slotwise outside the workers' pods. They set SLOTWISE_OBSERVE=slotwise-observer:9470.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - networkpolicy.yaml
