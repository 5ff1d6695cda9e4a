site_name: Jitney
site_description: Reproducible language-model inference in JAX
site_dir: build/site
use_directory_urls: false  # so that the built site opens from a folder
exclude_docs: |
  *.py
  __pycache__
hooks: [docs/hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  links: {anchors: warn, absolute_links: warn, unrecognized_links: warn}
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/linked]
          options:
            extensions: ["docs/hooks.py:FieldComments"]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Start: index.md
  - Using Jitney:
      - commands.md
      - python.md
      - interpretability.md
      - training.md
      - models.md
      - hub.md
      - tokenizers.md
  - Generating:
      - structured-output.md
      - speculation.md
      - server.md
      - embedded.md
  - Measuring:
      - scoring.md
      - corpus.md
      - jobs.md
      - perplexity.md
      - lm-eval.md
      - receipts.md
  - Hardware:
      - hardware.md
      - accelerators.md
      - performance.md
  - Reference:
      - api.md
      - flags.md
      - architecture.md
      - upgrading.md
