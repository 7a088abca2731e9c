// Streamlit's own shortcuts stop working once a control has the focus, and Page Down would then
// change that control. So the tour takes its keys first, before any control sees them.
if (!window.ulpscopeTourKeys) {
  window.ulpscopeTourKeys = true;
  const buttons = { PageUp: "back", ArrowLeft: "back", PageDown: "next", ArrowRight: "next" };
  let cameByTab = false;
  addEventListener("pointerdown", () => (cameByTab = false), true);
  addEventListener(
    "keydown",
    (event) => {
      cameByTab ||= event.key === "Tab";
      const button = document.querySelector(`.st-key-clicker-${buttons[event.key]} button`);
      if (!button || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
      // The arrows still move a text cursor, and a slider that was reached without a pointer.
      const isTyping = event.target.matches("[type=text]:not([role=combobox]), [type=number]");
      const isSliding = cameByTab && event.target.matches("[role=slider], [type=range]");
      if (event.key.startsWith("Arrow") && (isTyping || isSliding)) return;
      event.preventDefault();
      event.stopImmediatePropagation();
      document.activeElement?.blur();
      button.click();
    },
    true,
  );
}
