site_name: ee_control
theme:
  name: readthedocs
  highlightjs: false  # It would come from the network.
hooks:
  - docs/hooks.py
exclude_docs: |
  /hooks.py
  /images/*.py
  __pycache__/
watch: [README.md, ee_control]

nav:
  - Overview: README.md
  - tutorial.md
  - Guides:
      - maniskill.md
      - settings.md
      - collisions.md
      - planning.md
      - compliance.md
      - robots.md
      - demonstrations.md
      - kinematics.md
      - policies.md
      - real_robot.md
      - compatibility.md
  - Look up:
      - reference.md
      - benchmarks.md
      - CHANGELOG.md
  - Develop:
      - architecture.md
      - CONTRIBUTING.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source, so that the build needs no simulator.
            extensions: [docs/hooks.py:SharedDescriptions]
            filters: public  # A module's __all__, and a class's members without an underscore.
            docstring_options:
              warn_unknown_params: false  # One entry may describe several.
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
