site_name: crossgrad
site_description: Call PyTorch, JAX, TensorFlow and Dr.Jit from one another, with derivatives
# Links then also work when the site is opened from disk.
use_directory_urls: false
watch: [README.md, CONTRIBUTING.md, python]
hooks: [docs/root_pages.py]
exclude_docs: |
  /root_pages.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # Reads the source and the stubs, so that the build imports nothing.
            allow_inspection: false
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Start:
      - start/install.md
      - start/tutorial.md
      - start/examples.md
      - start/gallery.md
      - start/migrating.md
      - start/limits.md
  - Guides:
      - guides/calls.md
      - guides/rules.md
      - guides/memory.md
      - guides/compiled.md
      - guides/fusion.md
      - guides/replay.md
      - guides/state.md
      - guides/models.md
      - guides/gradcheck.md
      - The tape: guides/tape.md
      - guides/gpu.md
      - guides/distributed.md
      - guides/performance.md
      - guides/troubleshooting.md
      - guides/adapters.md
  - Frameworks:
      - frameworks/torch.md
      - frameworks/jax.md
      - frameworks/tensorflow.md
      - frameworks/drjit.md
      - frameworks/warp.md
      - frameworks/autograd.md
      - frameworks/pytensor.md
      - frameworks/numpy.md
  - Reference:
      - reference/calls.md
      - reference/derivatives.md
      - reference/fusion.md
      - reference/observing.md
      - reference/adapters.md
      - reference/support.md
  - Internals:
      - CONTRIBUTING.md
      - internals/architecture.md
      - internals/glossary.md
      - internals/patches.md
      - internals/formats.md
      - internals/testing.md
      - internals/speed.md
