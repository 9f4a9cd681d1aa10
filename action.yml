name: dsconform
description: Gate DeepSeek kernels on their numerics and their speed, with or without a GPU

inputs:
  command:
    description: "`check`, `report` (merges the shards of a check) or `bench`"
    default: check
  candidates:
    description: The candidates' files, separated by white space; patterns are expanded. Without any, the built-in kernels run.
    default: ""
  arguments:
    description: More filters and flags, separated by white space
    default: ""
  shard:
    description: "`K/N`, for one job of a matrix"
    default: 1/1
  name:
    description: Tells the artifacts of several gates in one workflow apart
    default: dsconform
  python:
    description: The Python that has torch. The package is installed into it if a candidate needs that.
    default: python3
  history-branch:
    description: "The branch that holds the speed history. Pushes add to it, which takes `contents: write`."
    default: dsconform-history
  threshold:
    description: By how much a time or a count may grow from the merge base
    default: 5%

outputs:
  verdict:
    description: "`pass`, `fail` or `inconclusive`"
    value: ${{ steps.gate.outputs.verdict }}
  report:
    description: The folder with `junit.xml`, `report.html` and `report.md`
    value: ${{ steps.gate.outputs.report }}

runs:
  using: composite
  steps:
    - id: sources
      shell: bash
      run: '"$GITHUB_ACTION_PATH/action/install.sh" key'
    - id: cache
      uses: actions/cache/restore@v6
      with:
        path: ${{ runner.temp }}/dsconform-program
        key: dsconform-${{ runner.os }}-${{ runner.arch }}-${{ steps.sources.outputs.key }}
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/action/install.sh"'
    # Saved at once, since a gate that fails would skip the usual save at the end of the job.
    - if: steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v6
      with:
        path: ${{ runner.temp }}/dsconform-program
        key: ${{ steps.cache.outputs.cache-primary-key }}
    - if: inputs.command == 'report'
      uses: actions/download-artifact@v8
      with:
        pattern: ${{ inputs.name }}-check-*
        path: ${{ runner.temp }}/${{ inputs.name }}-parts
    - id: gate
      shell: bash
      run: '"$GITHUB_ACTION_PATH/action/gate.sh"'
      env:
        GATE_COMMAND: ${{ inputs.command }}
        GATE_CANDIDATES: ${{ inputs.candidates }}
        GATE_ARGUMENTS: ${{ inputs.arguments }}
        GATE_SHARD: ${{ inputs.shard }}
        GATE_NAME: ${{ inputs.name }}
        GATE_HISTORY_BRANCH: ${{ inputs.history-branch }}
        GATE_THRESHOLD: ${{ inputs.threshold }}
        GATE_QUEUE_BASE: ${{ github.event.merge_group.base_ref }}
        DSCONFORM_PYTHON: ${{ inputs.python }}
    - if: ${{ !cancelled() && steps.gate.outputs.report }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ steps.gate.outputs.artifact }}
        path: ${{ steps.gate.outputs.report }}
        overwrite: true
