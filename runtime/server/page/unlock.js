// The dialog that asks for the server's key.

import { SENDABLE_KEY } from "./server.js";
import { $, write } from "./view.js";

/** Returns a function to call whenever `watch` has looked at the server. */
export function keyDialog(watch) {
  $("unlock").onsubmit = (event) => {
    event.preventDefault(); // it stays open until the server has taken the key
    const key = $("key").value.trim();
    const sendable = SENDABLE_KEY.test(key);
    write($("key-problem"), sendable ? "" : "A browser can send only a key made of letters, digits and !#$%&'*+-.^_`|~");
    if (sendable) watch.unlock(key);
    $("key").select();
  };
  return () => {
    const locked = watch.state === "locked";
    if (locked && !$("unlock").open) {
      $("unlock").showModal();
      $("key").select();
    } else if (!locked) {
      $("unlock").close();
      write($("key-problem"), "");
    }
    if (watch.refused && watch.key && !$("key-problem").textContent) {
      write($("key-problem"), "The server refused that key.");
    }
  };
}
