# Adds the sidecar to each Deployment that is not labelled `slotwise: skip`. The worker is the pod's first container.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # A merge finds a container by its name, so the worker has a known one while pod.yaml is merged.
  - target:
      kind: Deployment
      labelSelector: slotwise notin (skip, observer)
    patch: |
      - {op: move, from: /spec/template/spec/containers/0/name, path: /spec/workerName}
      - {op: add, path: /spec/template/spec/containers/0/name, value: slotwise-worker}
  - target:
      kind: Deployment
      labelSelector: slotwise notin (skip, observer)
    path: pod.yaml
  - target:
      kind: Deployment
      labelSelector: slotwise notin (skip, observer)
    patch: |
      - {op: move, from: /spec/workerName, path: /spec/template/spec/containers/0/name}
