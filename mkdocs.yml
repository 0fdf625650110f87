site_name: hf-mhc
site_dir: out/site
strict: true
theme:
  name: material
  font: false
exclude_docs: "*.py*"
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tutorial.md
  - results.md
  - status.md
  - How to:
      - models.md
      - other-models.md
      - training.md
      - own-code.md
      - cluster.md
      - recipes.md
      - data.md
      - comparing.md
      - diagnostics.md
      - integrations.md
      - deploying.md
      - native.md
      - extending.md
  - Background:
      - method.md
      - variants.md
      - families.md
      - performance.md
      - glossary.md
  - reference.md
  - contributing.md
markdown_extensions:
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
