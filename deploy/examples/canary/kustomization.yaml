# One more pod behind the same Service, with a bucket file of its own.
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
# The ConfigMap gets it too, so deleting the canary never deletes the one that the other pods mount.
nameSuffix: -canary
labels:
  - pairs: {track: canary}
    includeSelectors: true
replicas:
  - {name: vllm, count: 1}
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata:
        name: vllm
