site_name: jaxev
docs_dir: ../docs
site_dir: ../site
theme:
  name: readthedocs
nav:
  - A first analysis: index.md
  - Writing models: models.md
  - Reading the results: results.md
  - Diagnostics: diagnostics.md
  - Accuracy: accuracy.md
  - Long runs, GPUs and clusters: running.md
  - Comparing samplers: benchmarking.md
  - Gradients: gradients.md
  - The Gaussian estimate: gaussian.md
  - Figures, tables and exports: figures.md
  - Saving results: files.md
  - Changing the prior afterwards: reweighting.md
  - Examples: examples.md
  - Cosmology: cosmology.md
  - The concordance of 2004: concordance.md
  - Coming from another sampler: migrating.md
  - Theory: theory.md
  - Performance: performance.md
  - API: api.md
  - Contributing: contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_style: numpy
            docstring_options: { warn_unknown_params: false, warnings: false }
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
