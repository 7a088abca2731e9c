// Streamlit adds an entry to the browser's history whenever the address changes. One click on a
// link changes it several times, and the first change puts the new page's query on the old page's
// path. Back would land on such a halfway address. So each action adds one entry, and later
// changes replace it.
if (!window.ulpscopeHistory) {
  window.ulpscopeHistory = true;
  const push = history.pushState.bind(history);
  let hasActed = false;
  for (const action of ["pointerdown", "click", "keydown"]) {
    addEventListener(action, () => (hasActed = true), true);
  }
  history.pushState = (...entry) => {
    if (hasActed) push(...entry);
    else history.replaceState(...entry);
    hasActed = false;
  };
}
