# `make site` builds the documentation site. The README is its home page.
site_name: tfrl
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__

theme:
  name: material
  font: false  # The pages load nothing from other hosts.
  features: [content.code.copy, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            docstring_options: {warnings: false}
            # These methods are how tfrl's own trainer calls the models. They are not public.
            filters:
              - "!^_"
              - "!^(attention|auxiliary_losses|build|decode.*|embed|encode|initial_state)$"
              - "!^(log_probs|match_ids|p_gen|present|probs|public_ids|spell|without_copying)$"
              - "!^(article_states|candidate_logits|checkpoint_names|encoder_variables|output_bias)$"
              - "!^(run_stack|stack_configs|.*hugging_face_weights|NAME|ARCHITECTURES)$"

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first_summarizer.md
      - tutorials/own_reward.md
      - tutorials/explained_links.md
  - How-to guides:
      - how-to/train.md
      - how-to/pretrained.md
      - how-to/summarize.md
      - how-to/serve.md
      - how-to/reinforcement_learning.md
      - how-to/rewards.md
      - how-to/keras_models.md
      - how-to/critic_server.md
      - how-to/gpus.md
      - how-to/migration.md
      - how-to/rules.md
      - how-to/agents.md
      - how-to/applications.md
      - how-to/contributing.md
  - Explanation:
      - explanation/summarizer.md
      - explanation/critic.md
      - explanation/objectives.md
      - explanation/rules.md
      - explanation/architecture.md
  - Reference:
      - reference/glossary.md
      - reference/flags.md
      - reference/python.md
      - reference/api.md
      - reference/data.md
      - reference/graphs.md
      - reference/critic_protocol.md
      - reference/reliability.md
      - reference/scoreboard.md
      - reference/results.md
      - reference/speed.md
      - reference/agents.md
      - reference/active_learning.md
      - reference/text_games.md
      - reference/recursive_learner.md
      - reference/evolution.md
      - reference/language_model.md
      - changelog.md
