site_name: energy-tracking
site_dir: build/site
use_directory_urls: false  # so that it opens from the disk

theme:
  name: readthedocs
  highlightjs: false  # which would come from a CDN

nav:
  - index.md
  - tutorial.md
  - Guides: [training.md, comparing.md, saving.md, inference.md, cluster.md, doubts.md, trackers.md, profiling.md, devices.md]
  - Background: [method.md, accuracy.md]
  - Reference: [reference.md, api.md]

exclude_docs: generate.py

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # the shared options are added to each signature at import
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
