# From the repository's root, build the worker's image with:
#   docker build --file deploy/worker.Dockerfile --tag vllm-slotwise:v0.36.0 .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../vllm
components:
  - ../../sidecar
images: # Put your registry in front of each new name.
  - {name: vllm, newName: vllm-slotwise, newTag: v0.36.0}
  - {name: slotwise, newName: slotwise}
patches:
  - target: {kind: Deployment, name: vllm}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          limits: {nvidia.com/gpu: 1}
