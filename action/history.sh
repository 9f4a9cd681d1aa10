# shellcheck shell=bash
# The speed history, as the one file of a branch of its own. The work tree is never touched.

# Writes the branch's history to the file $1, and leaves its commit in $history_tip. A new branch has neither.
fetch_history() {
  history_tip=""
  : >"$1"
  local listed
  listed=$(git ls-remote origin "refs/heads/$GATE_HISTORY_BRANCH")
  if [ -n "$listed" ]; then
    git fetch --quiet --no-tags origin "refs/heads/$GATE_HISTORY_BRANCH"
    history_tip=$(git rev-parse FETCH_HEAD)
    git show "$history_tip:history.jsonl" >"$1"
  fi
}

# Appends the lines of the file $1. If another job was faster, it starts again from that one's history.
push_history() {
  local whole="$1.whole" attempt tree commit
  for attempt in 1 2 3 4 5; do
    fetch_history "$whole"
    cat "$1" >>"$whole"
    tree=$(printf '100644 blob %s\thistory.jsonl\n' "$(git hash-object -w "$whole")" | git mktree)
    commit=$(git -c user.name=dsconform -c user.email=dsconform@localhost commit-tree "$tree" \
      ${history_tip:+-p "$history_tip"} -m "Record the speed of $(git rev-parse HEAD)")
    git push --quiet origin "$commit:refs/heads/$GATE_HISTORY_BRANCH" && return
    sleep "$((attempt - 1))"
  done
  echo "::error::The history could not be pushed. The job needs \`permissions: contents: write\`."
  return 2
}

# The commit at which HEAD left the branch $1.
merge_base() {
  local deepen=()
  [ "$(git rev-parse --is-shallow-repository)" = false ] || deepen=(--unshallow)
  git fetch --quiet --no-tags "${deepen[@]}" origin "refs/heads/$1" "$(git rev-parse HEAD)" || return
  git merge-base FETCH_HEAD HEAD
}
