site_name: cudnn-cy
docs_dir: ..
site_dir: ../../build/site
exclude_docs: /site/
not_in_nav: /repository/
use_directory_urls: false  # so that the site can be read from a folder, with no server
hooks: [pages.py]
plugins: [search]
validation:
  links:
    absolute_links: warn
    unrecognized_links: warn
theme: readthedocs
markdown_extensions:
  - toc: { permalink: true, toc_depth: 2 }
