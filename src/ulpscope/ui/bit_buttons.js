// A float32's bits as buttons. A click shows at once and sends the whole pattern, so quick clicks
// add up whichever of them the server gets to see.
export default function ({ parentElement, data, setStateValue }) {
  const row = parentElement.querySelector(".ulp-bits") ?? build();
  row.style.setProperty("--columns", data.columns);
  row.send = (flip) => setStateValue("flip", flip);
  // The answer to an earlier click must not undo the clicks made since.
  if (data.clicks >= row.clicks) show(row, data.pattern);

  function build() {
    const made = Object.assign(document.createElement("div"), { className: "ulp-bits" });
    made.clicks = data.clicks;
    made.setAttribute("role", "group");
    made.setAttribute("aria-label", "The float32's bits. Press one to flip it.");
    data.roles.forEach((role, column) => {
      const button = Object.assign(document.createElement("button"), { className: role });
      button.setAttribute("aria-label", `Bit ${31 - column}, ${role}`);
      button.onclick = () => {
        show(made, (made.pattern ^ (1 << (31 - column))) >>> 0);
        made.send({ pattern: made.pattern, clicks: ++made.clicks });
      };
      made.append(button);
    });
    return parentElement.appendChild(made);
  }
}

function show(row, pattern) {
  row.pattern = pattern;
  [...row.children].forEach((button, column) => {
    const bit = (pattern >>> (31 - column)) & 1;
    button.textContent = bit;
    button.setAttribute("aria-pressed", Boolean(bit));
  });
}
