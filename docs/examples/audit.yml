# A GitHub Actions workflow: copy it to .github/workflows/. It expects `audit` on the runner's PATH, and the model,
# the launch script, the data and audit.toml in the checkout.
name: audit
on: [push, pull_request]

jobs:
  audit:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - name: Check the model, the recipe and the data
        run: audit model --config train.sh --data train.jsonl --format junit > audit.xml
      - name: Replay a step on the longest rows
        if: ${{ !cancelled() }}
        run: audit replay model --config train.sh --data train.jsonl --rows longest --format html > audit.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: audit
          path: |
            audit.xml
            audit.html
