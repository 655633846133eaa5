# The Gaudi example with a bucket file.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gaudi
components:
  - ../../buckets
configMapGenerator:
  - name: buckets
    files: [buckets.txt]
    options:
      immutable: true
      # `rollout undo` needs the ConfigMap that the old pods named, so Argo CD and Flux must not prune it.
      annotations:
        argocd.argoproj.io/compare-options: IgnoreExtraneous
        argocd.argoproj.io/sync-options: Prune=false
        kustomize.toolkit.fluxcd.io/prune: disabled
