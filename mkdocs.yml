site_name: jaxel
site_description: Empirical likelihood in JAX
use_directory_urls: false # so that the site can be read from disk

nav:
  - Quick start: index.md
  - Choosing a criterion and a sampler: choosing.md
  - Tasks:
      - Solve the inner problem: solver.md
      - Estimate and test: estimation.md
      - Fit a formula: formulas.md
      - Sample a posterior: sampling.md
      - Go beyond the draws: posterior.md
      - Detect mis-specification: misspecification.md
      - Run a simulation sweep: sweeps.md
      - Fit inside compiled code: kernels.md
      - Make it fast: speed.md
      - Run on a GPU: gpu.md
      - Migrate from another package: migrating.md
  - Reference:
      - Errors, warnings and statuses: errors.md
      - Criteria: criteria.md
      - Validation: validation.md
      - Benchmarks: benchmarks.md
      - The two papers: papers.md
      - Architecture: architecture.md
  - API:
      - jaxel: api/index.md
      - jaxel.models: api/models.md
      - jaxel.kernels: api/kernels.md
      - jaxel.plots: api/plots.md
      - jaxel.datasets: api/datasets.md
      - jaxel.papers: api/papers.md

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # Pygments colours the code, so the site loads nothing from elsewhere
  navigation_depth: 3
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/docstrings.py]
            filters: ["!^_", "!^trace_model$"] # Model.trace_model returns a private type
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: { returns_named_value: false, returns_multiple_items: false }
