site_name: kernelpool
site_description: A self-hosted code interpreter for AI agents

nav:
  - Introduction: index.md
  - quickstart.md
  - guides/troubleshooting.md
  - Build an agent:
      - guides/agent.md
      - guides/files.md
      - guides/disk.md
      - guides/tables-and-charts.md
      - guides/commands.md
      - guides/languages.md
      - guides/jobs.md
      - guides/tools.md
      - guides/network.md
      - guides/checkpoints.md
  - Connect a client:
      - guides/mcp.md
      - guides/chat-apps.md
      - guides/e2b.md
      - guides/jupyter.md
      - guides/gateway.md
      - guides/inspect.md
  - Run a service:
      - guides/production.md
      - guides/authentication.md
      - guides/monitoring.md
      - guides/deployment.md
      - guides/kubernetes.md
  - Reference:
      - reference/api.md
      - reference/settings.md
      - reference/cli.md
      - reference/http.md
      - reference/cells.md
      - reference/limits.md
      - reference/profiles.md
      - reference/image.md
      - reference/backends.md
      - reference/store.md
      - reference/checkpoint-format.md
      - reference/security.md
      - reference/snapshot.md
      - reference/performance.md
      - reference/tested.md
      - reference/architecture.md

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.integrate]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

hooks: [scripts/mkdocs_hooks.py]

plugins:
  - search:
      separator: '[\s\-.,:/=()\[\]"`]+' # so that "upload" finds files.upload(path)
  - mkdocstrings:
      handlers:
        python:
          paths: [pool]
          options:
            extensions: [scripts/mkdocs_hooks.py]
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
