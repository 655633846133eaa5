# The Gaudi example, with the runner taking its batches from the sidecar. One variable is all that differs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gaudi
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: vllm
      spec:
        template:
          spec:
            containers:
              - name: vllm
                env:
                  - {name: SLOTWISE_DRIVE, value: "unix:///run/slotwise/grpc.sock"}
