site_name: jaxlog-tracking
site_description: Experiment tracking for JAX

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Tour: index.md
  - Recipes:
      - recipes/language-model.md
      - recipes/rl.md
      - recipes/notebook.md
  - Guides:
      - guides/adopt.md
      - guides/numbers.md
      - guides/inside-a-model.md
      - guides/layers.md
      - guides/cheap.md
      - guides/services.md
      - guides/why-did-my-run-break.md
      - guides/sweeps.md
      - guides/compare.md
      - guides/cluster.md
      - guides/ci.md
  - Reference:
      - reference/api.md
      - reference/docstrings.md
      - reference/sharp-edges.md
      - reference/performance.md
      - Logging:
          - reference/values.md
          - reference/tracker.md
          - reference/record.md
          - reference/compiled-steps.md
          - reference/watching.md
          - reference/media.md
          - reference/scaling.md
          - reference/libraries.md
          - reference/stateful.md
      - Runs:
          - reference/runs.md
          - reference/page.md
          - reference/sources.md
          - reference/diagnosis.md
          - reference/guarantees.md
          - reference/run-folder.md
      - Backends:
          - reference/backends.md
          - reference/custom-backends.md
      - reference/architecture.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
