# From the repository's root, build the worker's image with:
#   docker build --file deploy/worker.Dockerfile --build-arg BASE="$VLLM_ASCEND_IMAGE" --tag vllm-ascend-slotwise:v0.27.1 .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../vllm
components:
  - ../../sidecar
images: # Put your registry in front of each new name.
  - {name: vllm, newName: vllm-ascend-slotwise, newTag: v0.27.1}
  - {name: slotwise, newName: slotwise}
patches:
  - target: {kind: Deployment, name: vllm}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          limits: {huawei.com/Ascend910: 1}
      # A command would replace the image's entry point, which sets up CANN.
      - {op: remove, path: /spec/template/spec/containers/0/command}
      - {op: add, path: /spec/template/spec/containers/0/args/0, value: vllm}
      - {op: add, path: /spec/template/spec/containers/0/args/1, value: serve}
