# The CUDA example with no sidecar: the pod gets one variable, and reports to the observer.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../vllm
  - ../../observer
images: # Put your registry in front of each new name.
  - {name: vllm, newName: vllm-slotwise, newTag: v0.36.0}
  - {name: slotwise, newName: slotwise}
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
                  - {name: SLOTWISE_OBSERVE, value: "slotwise-observer:9470"}
                resources:
                  limits: {nvidia.com/gpu: 1}
