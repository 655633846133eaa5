# Gives vLLM, on CUDA or Ascend, the file capture-sizes.json of a generated ConfigMap named capture-sizes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: Deployment
      labelSelector: slotwise notin (skip, observer)
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: COMPILATION_CONFIG
          valueFrom:
            configMapKeyRef: {name: capture-sizes, key: capture-sizes.json}
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --compilation-config=$(COMPILATION_CONFIG)
