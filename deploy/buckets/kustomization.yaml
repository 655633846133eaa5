# Gives vllm-gaudi the file buckets.txt of a generated ConfigMap named buckets, as in examples/stable.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target:
      kind: Deployment
      labelSelector: slotwise notin (skip, observer)
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: slotwise-buckets, configMap: {name: buckets}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: slotwise-buckets, mountPath: /etc/slotwise}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: VLLM_BUCKETING_FROM_FILE, value: /etc/slotwise/buckets.txt}
      # Under the pad strategy, sliced attention masks less padding than a file's buckets may have.
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: VLLM_HPU_FSDPA_SLICE_ENABLED, value: "false"}
