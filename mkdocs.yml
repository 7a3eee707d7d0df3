site_name: attnfuse
strict: true
use_directory_urls: false  # so that site/index.html can be read without a server
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            heading_level: 3
            members: false  # each name has its own entry, which tests/manual checks
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 88

nav:
  - Getting started: index.md
  - Using it:
      - recipes.md
      - switches.md
      - options.md
      - training.md
      - patterns.md
      - tools.md
      - performance-models.md
  - Reference:
      - limits.md
      - benchmarks.md
      - api.md
  - Working on it:
      - internals.md
      - contributing.md
