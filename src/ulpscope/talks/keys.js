// A talk's keys, on the Tour page and in an exported file. Each key presses a button of the slide.
if (!window.ulpscopeKeys) {
  window.ulpscopeKeys = true;
  const [back, next] = [".st-key-tour-back", ".st-key-tour-next"];
  const moves = { PageUp: back, ArrowLeft: back, PageDown: next, ArrowRight: next };
  const nextStop = ":is([aria-current=true] + a, nav:has(> [aria-current=true]:last-child))";
  const letters = { n: ".ulp-notes:not(.about)", f: ".st-key-fix", p: ".play", c: nextStop };
  const shown = (selector) => document.querySelector(`${selector}:not([inert] *)`);
  let cameByTab = false;

  const onKey = (event) => {
    const { key, target } = event;
    cameByTab ||= key === "Tab";
    if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (!shown(".st-key-tour-bar")) return;
    // The arrows still move a text cursor, and a slider that was reached without a pointer.
    const isTyping = target.matches("[type=text]:not([role=combobox]), [type=number]");
    const isSliding = cameByTab && target.matches("[role=slider], [type=range]");
    if (key.startsWith("Arrow") && (isTyping || isSliding)) return;
    if (!(key in moves) && (isTyping || target.matches("[role=combobox]"))) return;
    const choice = /^\d$/.test(key) ? `.st-key-tour-choice-${key}` : null;
    const part = shown(moves[key] ?? letters[key.toLowerCase()] ?? choice);
    if (!part) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    document.activeElement?.blur();
    (part.querySelector("a, button:enabled, input, summary") ?? part).click();
  };
  // A talk takes its keys before any control sees them, or Page Down would change that control.
  addEventListener("keydown", onKey, true);
  addEventListener("pointerdown", () => (cameByTab = false), true);
}
