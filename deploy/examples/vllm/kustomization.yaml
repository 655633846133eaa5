# Stands for the vLLM Deployment that you already have. It knows nothing of Slotwise.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
