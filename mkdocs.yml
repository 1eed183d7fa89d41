site_name: vllm-fl and patchkit
site_dir: build/site
use_directory_urls: false
strict: true
theme: {name: readthedocs, highlightjs: false}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Serving a model:
      - Tutorial: serving.md
      - running.md
      - models.md
      - census.md
      - quantization.md
      - parallelism.md
      - speculation.md
      - sleep.md
      - weight-transfer.md
      - cpu.md
      - ascend.md
      - operators.md
      - support.md
      - switching.md
  - Maintaining patches:
      - Tutorial: patching.md
      - writing-a-patch.md
      - editing-a-body.md
      - lifecycle.md
      - testing.md
      - probes.md
      - upgrade-gate.md
      - audit.md
      - moving-a-plugin.md
      - limits.md
      - patchkit-performance.md
  - Reference:
      - commands.md
      - environment.md
      - patches.md
      - api.md
      - glossary.md
  - Extending vllm-fl:
      - adding-a-device.md
      - adding-an-operator.md
      - gpu-check.md
      - architecture.md
