title: Visual counterfactual explanations
author: the cfxlib authors
copyright: "2027"
only_build_toc_files: true

# `cfx book` runs each chapter once, with papermill, and hands Jupyter Book the executed notebooks.
execute:
  execute_notebooks: "off"

bibtex_bibfiles: [book/references.bib]
parse:
  myst_enable_extensions: [colon_fence, deflist, dollarmath]

sphinx:
  extra_extensions: [sphinx.ext.autodoc, sphinxarg.ext]
  config:
    html_static_path: [book/_static]
    html_css_files: [course.css]
    mathjax_path: tex-svg-full.js # a local copy, so that the maths needs no network
    bibtex_reference_style: author_year
    myst_heading_anchors: 3
    nb_output_stderr: remove
    autodoc_typehints: none
    autodoc_member_order: bysource
    default_role: code
    # Jupyter Book's defaults include extensions that load scripts from other sites.
    thebe_config: {}
    html_theme_options:
      home_page_in_toc: true
      use_download_button: true
      use_fullscreen_button: false
      launch_buttons: {}
